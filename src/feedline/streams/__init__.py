"""Data that is read in order: one file for each kind of node, and the stages that read it."""
