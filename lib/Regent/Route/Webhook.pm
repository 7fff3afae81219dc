package Regent::Route::Webhook;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Posts each alert as JSON. `text` is what chat services show.

use Regent::Util::Error 'fail';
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

async sub alert ($self, $topic, $level, $text) {
    my $name     = $self->cluster->name;
    my $response = await $self->http->request(
        POST => '',
        { cluster => $name, event => $topic =~ s/ .*//r, severity => $level, message => $text, text => "$name: $text" }
    );
    return $response->is_success || fail(refused => 'the webhook answered ' . $response->status_line);
}

1;
