"""Everything that knows an older format: each module turns what a release stored into what is stored today."""
