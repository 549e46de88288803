"""One folder a vendor, and the code that they share."""
