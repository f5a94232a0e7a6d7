"""What `lrn serve` does with connections, below the app: parsing, limits and who is calling."""
