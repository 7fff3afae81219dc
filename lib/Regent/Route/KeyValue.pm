package Regent::Route::KeyValue;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Publishes the primary's address in a key-value store. A subclass gives fetch and replace, a compare-and-set, so
# that a manager with an older promotion number never overwrites a newer entry.

use Regent::Util::Async qw(background delay failure_of);
use Regent::Util::Error 'fail';
use Regent::Util::Json 'from_json';

use Class::Tiny 'cluster';

use constant RETRY_SECONDS => 2;

sub announce ($self, $change) { return $change->{is_certain} ? $self->publish($change) : Future->done }

async sub publish ($self, $change) {
    my $to    = $change->{to};
    my $entry = $self->{latest} =
        { host => $to->{hostname}, ip => $to->{ip}, port => 0 + $to->{port}, promotion => 0 + $change->{number} };
    my $error = (await failure_of($self->_write($entry))) // return;
    background($self->_retry($entry));
    die $error;
}

async sub _write ($self, $entry) {
    for my $attempt (1 .. 3) {
        my ($text, $version) = await $self->fetch;
        return if (eval { from_json($text)->{promotion} } // 0) > $entry->{promotion};
        return if await $self->replace($entry, $version);
    }
    return fail(refused => q{the primary's address could not be published: others keep changing the key});
}

async sub _retry ($self, $entry) {
    while ($self->{latest} == $entry && $self->cluster && $self->cluster->lock->is_wanted) {
        last if !await failure_of($self->_write($entry));
        await delay(RETRY_SECONDS);
    }
    return;
}

1;
