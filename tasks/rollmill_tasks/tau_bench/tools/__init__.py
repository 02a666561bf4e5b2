"""The tools of both domains.

They do what upstream's do for any arguments, ill-typed ones too: nothing is checked against a schema, and changes
made before a failure stay. So the order of the steps within a tool is part of its behaviour.
"""
