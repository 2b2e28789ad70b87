// Compiled once for each instruction set, with FSL_VECTOR_BYTES and FSL_TABLE defined.
//
// Everything included here lives in an anonymous namespace and uses no std:: template. The linker merges functions
// of one name, and baseline code would otherwise end up calling an AVX-512 copy.
#include "cpu/kernels.h"

#include "cpu/bn_overlap_relu.h"
#include "cpu/bn_pool_relu.h"
#include "cpu/conv3x3.h"
#include "cpu/conv3x3_weight_gradient.h"
#include "cpu/dn4_logits.h"
#include "cpu/dn4_logits_backward.h"
#include "cpu/linear_bn_relu.h"
#include "cpu/logistic_logits.h"
#include "cpu/multiply_adds.h"
#include "cpu/prototype_logits.h"
#include "cpu/resize.h"
#include "cpu/ridge_logits.h"
#include "cpu/row_products.h"
#include "cpu/sgd_logits.h"
#include "cpu/tim_logits.h"
#include "cpu/transduce.h"

namespace fsl {

extern const Kernels FSL_TABLE = {
    .prototype_logits = prototype_logits,
    .prototype_logits_backward = prototype_logits_backward,
    .transduce = transduce,
    .dn4_logits = dn4_logits,
    .dn4_logits_backward = dn4_logits_backward,
    .linear_bn_relu = linear_bn_relu,
    .linear_bn_relu_backward = linear_bn_relu_backward,
    .logistic_logits = logistic_logits,
    .ridge_logits = ridge_logits,
    .sgd_logits = sgd_logits,
    .tim_logits = tim_logits,
    .row_products = row_products,
    .row_sums = row_sums,
    .row_gram = row_gram,
    .conv3x3 = conv3x3,
    .conv3x3_weight_gradient = conv3x3_weight_gradient,
    .bn_pool_relu = bn_pool_relu,
    .bn_pool_relu_backward = bn_pool_relu_backward,
    .bn_overlap_relu = bn_overlap_relu,
    .bn_overlap_relu_backward = bn_overlap_relu_backward,
    .resize = resize,
    .multiply_adds = multiply_adds,
};

}  // namespace fsl
