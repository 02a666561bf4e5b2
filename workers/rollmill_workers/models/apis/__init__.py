"""The three model APIs: how each writes a request and assembles a streamed reply."""
