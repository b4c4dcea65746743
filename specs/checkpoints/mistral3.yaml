extends: llama
ignore: ["*vision_tower.*", "*multi_modal_projector.*"]

layouts:
  published: {prefix: language_model.}
  nested: {rename: {model.: model.language_model.}}
