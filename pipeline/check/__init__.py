"""Does a pack compute what its download computes?"""
