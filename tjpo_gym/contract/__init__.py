"""What an environment offers, how one is made from its id, and how its descriptors are named."""
