# Brown et al. 2020, Table 2.2. The printed weights sum to 101, and are normalised. The paper's
# epochs for WebText2 (2.9) and Wikipedia (3.4) do not follow from its weights; these use the weights.
data:
  corpora:
    common_crawl: {weight: 60, tokens: 410e9}
    webtext2: {weight: 22, tokens: 19e9}
    books1: {weight: 8, tokens: 12e9}
    books2: {weight: 8, tokens: 55e9}
    wikipedia: {weight: 3, tokens: 3e9}
