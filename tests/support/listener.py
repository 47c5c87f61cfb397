"""What Whisper hears through transformers, in the exporters' environment: python listener.py MODEL SAMPLES.npy"""

import sys

import numpy as np
import transformers

if __name__ == "__main__":
    processor = transformers.WhisperProcessor.from_pretrained(sys.argv[1])
    features = processor(np.load(sys.argv[2]), sampling_rate=16000, return_tensors="pt").input_features
    network = transformers.WhisperForConditionalGeneration.from_pretrained(sys.argv[1])
    print(processor.decode(network.generate(features, task="transcribe")[0], skip_special_tokens=True).strip())
