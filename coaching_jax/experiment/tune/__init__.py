"""`coaching tune`: a fixed number of shortened trials, scored on validation (Appendix C.3)."""
