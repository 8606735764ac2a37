// What test_header.py runs: npupack.hpp on the stand-in Llm. The first argument names a case.
#include <cassert>
#include <iostream>
#include <random>

#include "npupack.hpp"

using npupack::Llm;
using npupack::Tokens;

struct Pair {
    Llm npu, cpu;
    Pair() {
        npu.chunk = 8, npu.history = 50;
        npu.config = {{"chunk_limits", "[4, 8]"}};
        npupack::Handoff::configure(npu, cpu);
    }
};

std::vector<float> logits_alone(const Tokens& tokens) {
    Llm cpu;
    cpu.generate(tokens, 0);
    return cpu.outputs[0]->values;
}

Tokens counting(size_t count) {
    Tokens tokens;
    while (tokens.size() < count) tokens.push_back(1 + tokens.size() % 13);
    return tokens;
}

// Turns, replies that stop or are cut off, edits, resets, and an app that uses either model by itself.
void conversations(const std::string& cpu_chunk) {
    std::mt19937 random(7);
    Pair pair;
    pair.cpu.config["chunk"] = cpu_chunk;
    npupack::Handoff handoff(pair.npu, pair.cpu, 50);
    Tokens tokens;
    size_t spared = 0;
    for (int turn = 0; turn < 1000; ++turn) {
        const int event = random() % 12;
        if (event == 0) handoff.reset();
        if (event == 1) pair.cpu.reset();
        if (event == 2) pair.npu.reset(), pair.npu.generate({3, 4}, 0);
        if (event == 3) pair.cpu.reset(), pair.cpu.generate(Tokens(tokens.size() + 1, 2), 0);
        if (event == 4 && pair.cpu.getContext()->all_seq_len > 2) pair.cpu.eraseHistory(2, 0);
        if (event > 8) tokens.resize(random() % (tokens.size() + 1));
        for (int count = random() % 30 + tokens.empty(); count > 0; --count) tokens.push_back(random() % 16);
        const npupack::Reading reading = handoff.read(tokens);
        assert(reading.ready && reading.problem.empty());
        assert(pair.cpu.outputs[0]->values == logits_alone(tokens));
        spared += reading.npu_tokens;
        pair.cpu.generate(random() % 9);
        for (int token : pair.cpu.getContext()->output_tokens) tokens.push_back(token);
    }
    assert(spared > 3000);
}

// Prints, for each turn, the tokens that the NPU gave and that the CPU computed.
void work() {
    Pair pair;
    npupack::Handoff handoff(pair.npu, pair.cpu, 50);
    for (size_t length : {21, 41, 70, 80, 80}) {
        pair.cpu.computed = 0;
        std::cout << handoff.read(counting(length)).npu_tokens << " ";
        std::cout << pair.cpu.computed << "\n";
    }
}

// Plants a fault, runs the self-test if there is a file, and reads a prompt, which must come out right.
void faulty(const std::string& fault, const std::string& self_test) {
    Pair pair;
    std::vector<float> first;
    pair.npu.fault = [&](std::vector<float>& values) {
        const auto last_v = values.begin() + values.size() * 3 / 4;
        if (first.empty()) first = values;
        if (fault == "stale") values = first;
        if (fault == "zeros") std::fill(last_v, values.end(), 0);
        if (fault == "nan") *last_v = NAN;
        if (fault == "garbage") std::reverse(last_v, values.end());
    };
    if (fault == "untested" || !self_test.empty()) pair.npu.config["npupack_history"] = "20";
    if (fault == "history") pair.npu.history = 10;
    if (fault == "no debug") pair.cpu.config.erase("enable_debug");
    if (fault == "int8 cache") pair.cpu.config["attention_mode"] = "9";
    if (fault == "gpu") pair.cpu.config["backend_type"] = "\"opencl\"";
    if (fault == "draft") pair.cpu.config["speculative_type"] = "\"eagle\"";
    npupack::Handoff handoff(pair.npu, pair.cpu, 50);
    if (!self_test.empty()) std::cout << (handoff.self_test(self_test).passed ? "passed\n" : "failed\n");
    const npupack::Reading reading = handoff.read(counting(30));
    assert(reading.ready && pair.cpu.outputs[0]->values == logits_alone(counting(30)));
    std::cout << reading.npu_tokens << " " << reading.problem << "\n";
}

// Prints the logits after 11 tokens, then each K and V of the first chunk as [heads, rows, head size].
void truth() {
    Pair pair;
    pair.npu.generate(counting(8), 0);
    for (float value : logits_alone(counting(11))) std::cout << value << " ";
    for (float value : pair.npu.outputs[1]->values) std::cout << value << " ";
}

int main(int, char** argv) {
    const std::string name = argv[1];
    Llm alone;
    if (name == "conversations") conversations(argv[2]);
    if (name == "work") work();
    if (name == "faulty") faulty(argv[2], argv[3]);
    if (name == "truth") truth();
    if (name == "dropin") {
        const npupack::Verdict verdict = npupack::self_test(alone, argv[2]);
        std::cout << verdict.passed << " " << verdict.error << " " << alone.getContext()->all_seq_len;
    }
}
