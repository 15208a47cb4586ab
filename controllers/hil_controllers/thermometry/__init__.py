"""MR thermometry of moving tissue by the proton resonance frequency (PRF) shift."""
