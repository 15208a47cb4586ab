"""Models of the HIFU transducer, the MLC and the motion stage."""
