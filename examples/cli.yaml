seed_everything: 0
model:
  class_path: sfda_lightning.CRCo
  init_args:
    model: amazon.safetensors
    baseline: aad
    views:
      min_area: 0.08
data:
  class_path: sfda_lightning.data.Office31DataModule
  init_args:
    root: data/office31
    domain: webcam
trainer:
  max_epochs: 10
  callbacks:
    - class_path: sfda_lightning.callbacks.LabelFreeScores
    - class_path: sfda_lightning.callbacks.EMATeacher # replaces the method's own
      init_args:
        momentum: 0.95
