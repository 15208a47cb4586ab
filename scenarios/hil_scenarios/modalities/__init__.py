"""Treatment modalities, each of which builds its own device and delivery."""
