"""Times faltung against PyTorch. suite/README.md gives the method."""
