"""Small transformers models with random weights, saved with a tokenizer as a download has them."""

import json
import string

import tokenizers
import torch
import transformers

CHAT = "{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}<assistant>"
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT = SIZES | {"vocab_size": 64, "max_position_embeddings": 200, "initializer_range": 0.3}


def byte_tokenizer(**options):
    """One token for each byte, so that a character may span several."""
    alphabet = ["<pad>", "</s>", "<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options)


def save_generator(folder, kind, generation=None, **settings):
    """Returns the model and its tokenizer."""
    torch.manual_seed(0)
    kind, tokenizer = getattr(transformers, kind), byte_tokenizer(chat_template=CHAT)
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    model = kind(kind.config_class(**tokens, **settings)).eval()
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def save_model(folder, kind, *parts, **settings):
    """`parts` are its tokenizer and processors."""
    torch.manual_seed(0)
    model = (kind := getattr(transformers, kind))(kind.config_class(**settings)).eval()
    for part in (model, *parts):
        part.save_pretrained(folder)
    return model


def word_pieces(**options):
    """BERT's kind of tokenizer, with a token for each letter."""
    letters = [*string.ascii_lowercase, *".,?"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocabulary, **{"model_max_length": 200} | options)


def save_sentence_encoder(folder):
    """With mean pooling, a limit of 120 tokens, and prompts. Returns the model and its tokenizer."""
    model = save_model(folder, "BertModel", tokenizer := word_pieces(), **BERT)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    steps = [
        {"name": str(number), "type": f"sentence_transformers.models.{kind}", "path": path}
        for number, (kind, path) in enumerate(paths.items())
    ]
    files = {
        "modules.json": steps,
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 120},
        "config_sentence_transformers.json": {"prompts": {"query": "ask, ", "document": ""}},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return model, tokenizer


def save_tagger(folder):
    labels = dict(enumerate(["O", "B-PLACE", "I-PLACE", "B-TIME", "I-TIME"]))
    return save_model(folder, "BertForTokenClassification", word_pieces(), **BERT, id2label=labels)


def save_detector(folder):
    """Its processor keeps the aspect ratio."""
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 96})
    sizes = SIZES | {"image_size": [64, 96], "patch_size": 16, "num_detection_tokens": 6, "initializer_range": 0.3}
    model = save_model(folder, "YolosForObjectDetection", processor, **sizes, num_labels=3)
    model.vit.embeddings.detection_tokens.data.normal_()
    model.save_pretrained(folder)
    return model


def greedy_text(model, tokenizer, prompt, count, **options):
    inputs = tokenizer(prompt, return_tensors="pt")
    (tokens,) = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    return tokenizer.decode(
        tokens[0 if model.config.is_encoder_decoder else inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
