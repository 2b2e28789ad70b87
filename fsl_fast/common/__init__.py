"""What every part needs: errors, atomic files, options, progress, signals and devices."""
