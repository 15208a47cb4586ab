"""Readers for recorded cines in each supported format, and for masks drawn on them."""
