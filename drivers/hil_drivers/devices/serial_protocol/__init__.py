"""The binary serial protocol of docs/protocol.md, and the drivers that implement it."""
