# MassiveText in ten languages, as RETRO samples it (Borgeaud et al. 2022, Table 8). The printed weights sum
# to 1.0005, and are normalised. The paper gives GitHub no language.
data:
  corpora:
    web_en: {weight: 0.314, tokens: 483002e6, language: en}
    web_ru: {weight: 0.033, tokens: 103954e6, language: ru}
    web_es: {weight: 0.033, tokens: 95762e6, language: es}
    web_zh: {weight: 0.033, tokens: 95152e6, language: zh}
    web_fr: {weight: 0.033, tokens: 59450e6, language: fr}
    web_de: {weight: 0.033, tokens: 57546e6, language: de}
    web_pt: {weight: 0.033, tokens: 44561e6, language: pt}
    web_it: {weight: 0.033, tokens: 35255e6, language: it}
    web_sw: {weight: 0.0044, tokens: 2246e6, language: sw}
    web_ur: {weight: 0.0011, tokens: 631e6, language: ur}
    books: {weight: 0.25, tokens: 3423740e6, language: en}
    news: {weight: 0.1, tokens: 236918e6, language: en}
    wikipedia_en: {weight: 0.0285, tokens: 3977e6, language: en}
    wikipedia_de: {weight: 0.003, tokens: 2155e6, language: de}
    wikipedia_fr: {weight: 0.003, tokens: 1783e6, language: fr}
    wikipedia_ru: {weight: 0.003, tokens: 1411e6, language: ru}
    wikipedia_es: {weight: 0.003, tokens: 1270e6, language: es}
    wikipedia_it: {weight: 0.003, tokens: 1071e6, language: it}
    wikipedia_zh: {weight: 0.003, tokens: 927e6, language: zh}
    wikipedia_pt: {weight: 0.003, tokens: 614e6, language: pt}
    wikipedia_ur: {weight: 0.0001, tokens: 61e6, language: ur}
    wikipedia_sw: {weight: 0.0004, tokens: 15e6, language: sw}
    github: {weight: 0.05, tokens: 374952e6}
