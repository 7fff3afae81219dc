package Regent::Route::Webhook;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Posts each alert as JSON. `text` is what chat services show.

use Regent::Util::Async qw(delay failure_of);
use Regent::Util::Error qw(error_kind fail);
use Regent::Util::Http;

use Class::Tiny 'cluster', {
    http => sub ($self) {
        Regent::Util::Http->new(
            name    => 'the webhook',
            urls    => [$self->cluster->config->get('webhook_url')],
            seconds => 10
        );
    }
};

use constant RETRY_SECONDS     => (0.5, 2, 8);
use constant TOO_MANY_REQUESTS => 429;

async sub alert ($self, $message) {
    my $body = { %$message, text => "$message->{cluster}: $message->{message}" };
    for my $pause (RETRY_SECONDS) {
        my $error = (await failure_of($self->_post($body))) // return;
        die $error if error_kind($error) ne 'unreachable';
        await delay($pause);
    }
    return await $self->_post($body);
}

async sub _post ($self, $body) {
    my $response = await $self->http->request(POST => '', $body);
    return if $response->is_success;
    return fail($response->code == TOO_MANY_REQUESTS ? 'unreachable' : 'refused',
        'the webhook answered ' . $response->status_line);
}

1;
