- id: milk
  prompt: Note that the milk is out.
  solution:
    - {tool: write, arguments: {key: milk, text: out}}
- id: tea
  prompt: Note that the tea is low, and confirm it.
  solution:
    - {tool: write, arguments: {key: tea, text: low}}
  says: [tea]
