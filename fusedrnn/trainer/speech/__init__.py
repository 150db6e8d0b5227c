"""Readers of speech data. Importing them needs no extra; reading needs the `speech` extra."""

from fusedrnn.trainer.speech.audio import audio_features
from fusedrnn.trainer.speech.corpus import SpeechCorpus, Utterance, open_corpus
from fusedrnn.trainer.speech.files import import_extra

__all__ = ["SpeechCorpus", "Utterance", "audio_features", "import_extra", "open_corpus"]
