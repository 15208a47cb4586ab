"""OpenIGTLink: receiving live images, and sending positions."""
