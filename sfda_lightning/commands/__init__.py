"""The parts of the command `sfda`. `parsing`, `arguments` and `output` import no torch, so help comes at once."""
