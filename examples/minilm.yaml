name: minilm
source: models/minilm
memory: 400Mi  # Its weights are downloaded as it loads, so its files say nothing of its size.
copies: {min: 1, max: 2}
