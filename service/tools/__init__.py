"""What the commands need to check a port: comparison, identification, test vectors and models."""
