# Projects up, activates, and projects down. docs/specs.md lists its fields.
equations:
  gated: activation.kind in ['swiglu', 'geglu', 'geglu_tanh', 'reglu', 'reglu2']
  gate: linear(x, width, bias=bias) if gated else null
  up: linear(x, width, bias=bias)
  activated: activate(gate, up, **activation) if gated else activate(up, **activation)
  down: linear(activated, hidden, bias=bias)
