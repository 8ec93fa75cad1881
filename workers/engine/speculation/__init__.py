"""Speculative decoding: guess a request's next tokens, and check all the guesses in one step.

A proposer makes the guesses, `speculator` turns those that are worth their rows into drafts, and `verification` keeps
the draft tokens that equal the target's own samples. So a proposer decides the speed, and never the text.
"""
