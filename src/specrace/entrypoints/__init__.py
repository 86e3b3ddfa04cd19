"""The ways in, apart from the library: the command line, the server, batch jobs and transformers' `generate`."""
