"""What is behind `CompressedCache`."""
