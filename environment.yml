# From the project's root: conda env create -f environment.yml
name: dparl-kit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .[lab]
