package Regent::Route::Consul;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use parent 'Regent::Route::KeyValue';

use URI::Escape 'uri_escape';
use Regent::Util::Error 'fail';
use Regent::Util::Http;

use Class::Tiny {
    http => sub ($self) {
        my $config = $self->cluster->config;
        Regent::Util::Http->new(
            name => 'Consul',
            urls => Regent::Util::Http::split_urls($config->get('publish_consul')),
            tls  => { ca => $config->get('consul_ca') }
        );
    },
};

async sub fetch ($self) {
    my $response = await $self->_ask(GET => 'raw&consistent');
    return $response->code == 404 ? ('', 0) : ($response->content, $response->header('X-Consul-Index'));
}

async sub replace ($self, $entry, $version) {
    return (await $self->_ask(PUT => "cas=$version", $entry))->content =~ /true/;
}

async sub _ask ($self, $method, $query, $data = undef) {
    my $token    = $self->cluster->config->get('consul_token');
    my $path     = '/v1/kv/regent/' . uri_escape($self->cluster->name) . "/primary?$query";
    my $response = await $self->http->request($method, $path, $data, $token ? ('X-Consul-Token' => $token) : ());
    return $response if $response->is_success || $response->code == 404 && $method eq 'GET';
    return fail(refused => 'Consul answered ' . $response->status_line . '. Check consul_token');
}

1;
