"""What transcribe.py implements of a Whisper folder's settings, and the prompt that they ask for."""

from pathlib import Path

from model_folder import BOOKKEEPING, Fields, Settings, any_value, settings
from sampling import GENERATION
from tokenizing import TOKENIZER

#: Samples: in a second, in a frame of the spectrum, between frames, and in what the model hears at a time.
RATE, FRAME, HOP, CHUNK = 16000, 400, 160, 30 * 16000

#: The fields of generation_config.json. The last three serve only timestamps.
WHISPER_GENERATION: Fields = {
    **GENERATION,
    **any_value("""
        language task forced_decoder_ids lang_to_id task_to_id is_multilingual no_timestamps_token_id
        alignment_heads max_initial_timestamp_index prev_sot_token_id
    """),
    **dict.fromkeys(("do_sample", "return_timestamps", "condition_on_prev_tokens"), (False,)),
}
#: The fields of config.json. The last line serves only training, timestamps and classifiers.
CONFIG: Fields = {
    **WHISPER_GENERATION,
    **any_value("""
        vocab_size d_model num_mel_bins num_hidden_layers *coder_layers *coder_attention_heads *coder_ffn_dim
        max_target_positions tie_word_embeddings
        apply_spec_augment mask_time_* mask_feature_* median_filter_width classifier_proj_size use_weighted_layer_sum
    """),
    "model_type": ("whisper",),
    "activation_function": ("gelu",),
    "is_encoder_decoder": (True,),
    "max_source_positions": (CHUNK // HOP // 2,),
    "scale_embedding": (False,),
}
#: The fields of preprocessor_config.json. transformers computes the filters anew, whatever the file holds.
PREPROCESSOR: Fields = {
    **BOOKKEEPING,
    **any_value("mel_filters return_attention_mask"),
    "feature_extractor_type": ("WhisperFeatureExtractor",),
    "sampling_rate": (RATE,),
    "n_fft": (FRAME,),
    "hop_length": (HOP,),
    "chunk_length": (CHUNK // RATE,),
    "n_samples": (CHUNK,),
    "nb_max_frames": (CHUNK // HOP,),
    "padding_side": ("right",),
    "padding_value": (0,),
    "dither": (0,),
}
#: The further fields of tokenizer_config.json shape only the labels for training.
WHISPER_TOKENIZER = TOKENIZER | any_value("language task predict_timestamps")

#: Fine-tuned models often give their language by name.
LANGUAGES = """
    afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az bashkir:ba basque:eu
    belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg cantonese:yue catalan:ca chinese:zh croatian:hr
    czech:cs danish:da dutch:nl english:en estonian:et faroese:fo finnish:fi french:fr galician:gl georgian:ka
    german:de greek:el gujarati:gu haitian_creole:ht hausa:ha hawaiian:haw hebrew:he hindi:hi hungarian:hu
    icelandic:is indonesian:id italian:it japanese:ja javanese:jw kannada:kn kazakh:kk khmer:km korean:ko lao:lo
    latin:la latvian:lv lingala:ln lithuanian:lt luxembourgish:lb macedonian:mk malagasy:mg malay:ms malayalam:ml
    maltese:mt maori:mi marathi:mr mongolian:mn myanmar:my nepali:ne norwegian:no nynorsk:nn occitan:oc pashto:ps
    persian:fa polish:pl portuguese:pt punjabi:pa romanian:ro russian:ru sanskrit:sa serbian:sr shona:sn sindhi:sd
    sinhala:si slovak:sk slovenian:sl somali:so spanish:es sundanese:su swahili:sw swedish:sv tagalog:tl tajik:tg
    tamil:ta tatar:tt telugu:te thai:th tibetan:bo turkish:tr turkmen:tk ukrainian:uk urdu:ur uzbek:uz vietnamese:vi
    welsh:cy yiddish:yi yoruba:yo
"""


def config_in(folder: Path) -> Settings:
    """config.json, once it and the preprocessor's settings are known to be what the example implements."""
    config = settings(folder / "config.json", required=True)
    Settings(config.file, {"model_type": config["model_type"]}).check(CONFIG)
    known = PREPROCESSOR | {"feature_size": (config["num_mel_bins"],)}
    settings(folder / "preprocessor_config.json").check(known)
    processor = settings(folder / "processor_config.json").check(BOOKKEEPING | any_value("feature_extractor"))
    Settings(processor.file, processor.get("feature_extractor", {})).check(known)
    return config.check(CONFIG)


def language_token(generation: Settings, language: str) -> int:
    """From a name, a code or a token: German, de or <|de|>."""
    codes = dict(pair.split(":") for pair in LANGUAGES.split())
    name = str(language).lower().strip("<|>").replace(" ", "_")
    token = f"<|{codes.get(name, name)}|>"
    if token not in generation["lang_to_id"]:
        raise ValueError(f"The model knows no language {language!r}. Give a code such as en or de with --language")
    return generation["lang_to_id"][token]


def prompt_of(config: Settings, generation: Settings, language: str | None, task: str | None) -> list[int | None]:
    """The start, the language, the task, and "no timestamps". The language is None where the model is to detect it."""
    language, task = language or generation.get("language"), task or generation.get("task")
    if (language or task) and not generation.get("is_multilingual", True):
        if (language or "en").lower() not in ("en", "english", "<|en|>") or task == "translate":
            raise ValueError("The model only transcribes English, and takes no other language or task")
        language = task = None
    if language or task:
        if (task := task or "transcribe") not in generation["task_to_id"]:
            raise ValueError(f"The model knows no task {task!r}. Give transcribe or translate with --task")
        middle = [language_token(generation, language) if language else None, generation["task_to_id"][task]]
    else:
        # The older way to say the same: pairs of a place and a token.
        forced = generation.get("forced_decoder_ids", config.get("forced_decoder_ids")) or []
        if [place for place, _ in forced] != list(range(1, len(forced) + 1)):
            raise ValueError(f"forced_decoder_ids must number its places from 1 with no gap, and is {forced}")
        middle = [token for _, token in forced if token is not None]
        if "lang_to_id" in generation and (not forced or forced[0][1] is None):
            middle.insert(0, None)
    prompt = [generation["decoder_start_token_id"], *middle]
    no_timestamps = generation.get("no_timestamps_token_id")
    return prompt if no_timestamps in (None, prompt[-1]) else [*prompt, no_timestamps]


def longest_transcript(config: Settings, generation: Settings, prompt_length: int) -> int:
    """In tokens, for one chunk. For Whisper, transformers doesn't count the prompt towards max_length."""
    room = config["max_target_positions"] - prompt_length
    return min(room, generation.get("max_new_tokens", generation.get("max_length", room)))
