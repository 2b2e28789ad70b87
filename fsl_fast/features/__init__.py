"""From images to features, and the bank that keeps them."""
