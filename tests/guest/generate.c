// Continues a prompt greedily with llama.cpp, and prints the tokens and the times as JSON.
//
//   generate MODEL PROMPT TOKENS
//
// The layers are spread over the devices of the plug-in that GGML_BACKEND_PATH names.
// With none, they stay on the CPU. llama.cpp's log goes to stderr.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <llama.h>

// ggml schedules over 16 backends at most, and the CPU is one of them.
#define MAX_DEVICES 15
#define CONTEXT 256
#define MAX_PROMPT 32

static void require(bool holds, const char *problem) {
  if (!holds) {
    fprintf(stderr, "generate: %s\n", problem);
    exit(1);
  }
}

static int find_devices(ggml_backend_dev_t *devices) {
  int count = 0;
  const char *path = getenv("GGML_BACKEND_PATH");
  ggml_backend_reg_t own = path ? ggml_backend_load(path) : NULL;
  for (size_t at = 0; own && at < ggml_backend_reg_dev_count(own) && count < MAX_DEVICES; at++)
    devices[count++] = ggml_backend_reg_dev_get(own, at);
  return count;
}

// A model with no vocabulary takes each byte as a token.
static int tokenize(const struct llama_vocab *vocabulary, const char *text, llama_token *tokens) {
  int length = strlen(text);
  if (llama_vocab_type(vocabulary) != LLAMA_VOCAB_TYPE_NONE)
    return llama_tokenize(vocabulary, text, length, tokens, MAX_PROMPT, true, false);
  int count = 0;
  for (; count < length && count < MAX_PROMPT; count++)
    tokens[count] = (unsigned char)text[count];
  return count;
}

static void print_text(const struct llama_vocab *vocabulary, const llama_token *tokens, int count) {
  static char text[64 * CONTEXT];
  int length = 0;
  if (llama_vocab_type(vocabulary) != LLAMA_VOCAB_TYPE_NONE)
    length = llama_detokenize(vocabulary, tokens, count, text, sizeof text, false, false);
  // Each byte as an escape of its own is valid JSON even if a token ends in mid-character.
  for (int at = 0; at < length; at++)
    printf("\\u%04x", (unsigned char)text[at]);
}

int main(int argc, char **argv) {
  require(argc == 4, "usage: generate MODEL PROMPT TOKENS");
  int count = atoi(argv[3]);
  require(count >= 2 && count <= CONTEXT - MAX_PROMPT, "TOKENS is out of range");
  llama_backend_init();

  int64_t began = ggml_time_us();
  ggml_backend_dev_t devices[MAX_DEVICES + 1] = {0};
  int device_count = find_devices(devices);
  struct llama_model_params placement = llama_model_default_params();
  placement.devices = devices;
  placement.n_gpu_layers = 999;
  struct llama_model *model = llama_model_load_from_file(argv[1], placement);
  require(model, "cannot load the model");
  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = CONTEXT;
  settings.n_batch = settings.n_ubatch = MAX_PROMPT;
  settings.n_threads = settings.n_threads_batch = 1;
  // Left to choose, the CPU and a device might sum in different orders.
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context *context = llama_init_from_model(model, settings);
  require(context, "cannot make a context");
  int64_t loaded = ggml_time_us(), prompted = 0;

  const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
  llama_token sequence[CONTEXT];
  int length = tokenize(vocabulary, argv[2], sequence);
  require(length > 0, "the prompt is empty or too long");
  const llama_token *tokens = sequence + length;
  struct llama_batch_ext *batch = llama_batch_ext_init(context);
  struct llama_sampler *greedy = llama_sampler_init_greedy();
  llama_pos fed = 0;
  for (int made = 0; made < count; made++) {
    llama_batch_ext_clear(batch);
    for (; fed < length; fed++) {
      int entry = llama_batch_ext_add_token(batch, 0, sequence[fed]);
      llama_batch_ext_set_pos(batch, entry, &fed);
      llama_batch_ext_set_output_logits(batch, entry, fed == length - 1);
    }
    require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "cannot decode");
    sequence[length++] = llama_sampler_sample(greedy, context, -1);
    if (made == 0)
      prompted = ggml_time_us();
  }
  int64_t each = (ggml_time_us() - prompted) / (count - 1);

  printf("{\"devices\": %d, \"load_us\": %" PRId64 ", \"prompt_us\": %" PRId64
         ", \"token_us\": %" PRId64 ", \"tokens\": [",
         device_count, loaded - began, prompted - loaded, each);
  for (int at = 0; at < count; at++)
    printf("%s%d", at ? ", " : "", tokens[at]);
  printf("], \"text\": \"");
  print_text(vocabulary, tokens, count);
  printf("\"}\n");
}
