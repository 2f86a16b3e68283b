"""`praxis verify` and `praxis tune`: what a bundle goes through on the machine that will run it."""
