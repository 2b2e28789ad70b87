"""`doctor` and `demo`: whether the installation works."""
