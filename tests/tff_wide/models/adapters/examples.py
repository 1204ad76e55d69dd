"""Small models in the manner of Keras's current examples. They need Keras 3."""

import keras
from keras import layers, ops


def convnet(k, shape, outputs, rate=0.3):
    return keras.Sequential(
        [
            keras.Input(shape=shape),
            layers.Conv2D(4 * k, kernel_size=(3, 3), activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(pool_size=(2, 2)),
            layers.Flatten(),
            layers.Dropout(rate),
            layers.Dense(outputs, activation="softmax"),
        ]
    )


def lstm(k, shape, outputs, rate=0.3):
    inputs = keras.Input(shape=(None,), dtype="int32")
    x = layers.Embedding(32, 4, mask_zero=True)(inputs)
    x = layers.Bidirectional(layers.LSTM(4 * k, dropout=rate))(x)
    return keras.Model(inputs, layers.Dense(outputs)(x))


class TransformerBlock(layers.Layer):
    def __init__(self, embed_dim, num_heads, ff_dim, rate, **kwargs):
        super().__init__(**kwargs)
        self.att = layers.MultiHeadAttention(num_heads=num_heads, key_dim=embed_dim)
        self.ffn = keras.Sequential([layers.Dense(ff_dim, "gelu"), layers.Dense(embed_dim)])
        self.norms = [layers.LayerNormalization(epsilon=1e-6) for _ in range(2)]
        self.dropout = layers.Dropout(rate)

    def call(self, inputs):
        x = self.norms[0](inputs + self.dropout(self.att(query=inputs, value=inputs)))
        return self.norms[1](x + self.ffn(x))


class TokenAndPositionEmbedding(layers.Layer):
    def __init__(self, maxlen, vocab_size, embed_dim, **kwargs):
        super().__init__(**kwargs)
        self.token_emb = layers.Embedding(input_dim=vocab_size, output_dim=embed_dim)
        self.pos_emb = layers.Embedding(input_dim=maxlen, output_dim=embed_dim)

    def call(self, x):
        positions = ops.arange(start=0, stop=ops.shape(x)[-1], step=1)
        return self.token_emb(x) + self.pos_emb(positions)


def transformer(k, shape, outputs, rate=0.3):
    inputs = layers.Input(shape=shape)
    x = TokenAndPositionEmbedding(shape[0], 32, 4 * k)(inputs)
    x = layers.GlobalAveragePooling1D()(TransformerBlock(4 * k, 2, 8 * k, rate)(x))
    return keras.Model(inputs=inputs, outputs=layers.Dense(outputs, activation="softmax")(x))


def frozen_backbone(k, shape, outputs, rate=0.3):
    stem = [layers.SeparableConv2D(2, 3), layers.BatchNormalization(), layers.ReLU()]
    base = keras.Sequential([keras.Input(shape), *stem])
    base.trainable = False
    inputs = keras.Input(shape=shape)
    x = layers.RandomFlip("horizontal")(inputs) if rate else inputs
    x = layers.GlobalAveragePooling2D()(base(x, training=False))
    x = layers.Dropout(rate)(layers.Dense(4 * k, activation="relu")(x))
    return keras.Model(inputs, layers.Dense(outputs)(x))


class Subclassed(keras.Model):
    def __init__(self, k, shape, outputs, rate=0.3, **kwargs):
        super().__init__(**kwargs)
        self.hidden = [layers.Dense(4 * k, activation="relu") for _ in range(2)]
        self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(rate)
        self.head = layers.Dense(outputs, activation="softmax", kernel_regularizer="l2")
        self.arguments = {"k": k, "shape": None, "outputs": outputs, "rate": rate}

    def get_config(self):
        return super().get_config() | self.arguments

    def call(self, inputs, training=False):
        x = self.norm(self.hidden[0](inputs), training=training)
        return self.head(self.dropout(x + self.hidden[1](x), training=training))
