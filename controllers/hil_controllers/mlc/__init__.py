"""Control of a multileaf collimator (MLC)."""
