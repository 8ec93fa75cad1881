"""How the ranks of a tensor-parallel group talk: the plan channel, and collectives such as all-reduce."""
