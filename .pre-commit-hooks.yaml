- id: schemagen-build
  name: schemagen build
  description: Regenerate the modules from the schemas.
  entry: schemagen build
  language: python
  pass_filenames: false
  always_run: true

- id: schemagen-lint
  name: schemagen lint
  description: Check the schemas, their locks and the generated code.
  entry: schemagen lint
  language: python
  pass_filenames: false
  always_run: true

- id: schemagen-breaking
  name: schemagen breaking
  description: Check that checkpoints from the last commit still restore.
  entry: schemagen breaking --against HEAD
  language: python
  pass_filenames: false
  always_run: true

# It runs your factories, so it needs your project's own environment.
- id: schemagen-lock
  name: schemagen lock
  description: Check that the locks match the states.
  entry: schemagen lock --check
  language: system
  pass_filenames: false
  always_run: true
