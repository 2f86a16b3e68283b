"""What an export is for: the chip, its tiles, the backend and the number formats."""
