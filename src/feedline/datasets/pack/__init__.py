"""`pack()`: documents laid into rows of one length. Streams share the options and arrangement."""
