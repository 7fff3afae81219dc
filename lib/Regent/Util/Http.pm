package Regent::Util::Http;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Requests to a service that has several equal addresses: one that does not answer is passed over.

use HTTP::Request;
use Net::Async::HTTP;
use Regent::Util::Async qw(loop);
use Regent::Util::Error 'fail';
use Regent::Util::Json 'public_json';

# `name` stands for the service in errors, since a URL may be a secret. `tls` holds ca, cert and key.
use Class::Tiny qw(name urls), { tls => sub { {} }, seconds => 2 };

sub BUILD ($self, $) {
    my %tls = map { $self->tls->{$_} ? ("SSL_${_}_file" => $self->tls->{$_}) : () } qw(ca cert key);
    $self->{agent} = Net::Async::HTTP->new(
        user_agent               => 'Regent',
        max_redirects            => 0,
        pipeline                 => 0,
        max_connections_per_host => 4,
        %tls
    );
    return loop->add($self->{agent});
}

# The error's code is 'timeout' if any address was silent.
async sub request ($self, $method, $path, $data = undef, @headers) {
    my ($urls, $problem, $was_silent) = ($self->urls);
    for my $url ([@$urls]->@*) {
        my $request = HTTP::Request->new(
            $method,
            $url . $path,
            ['Content-Type' => 'application/json', @headers],
            defined $data ? public_json($data, 1) : ()
        );
        my $response = eval { await $self->{agent}->do_request(request => $request, timeout => $self->seconds) };
        return $response if $response && $response->code < 500;
        $problem = $response ? $response->status_line : "$@" =~ s/ at \S+ line \d+.*|\s+\z//sr;
        $was_silent ||= $problem =~ /\ATimed out/;
        push @$urls, shift @$urls if $urls->[0] eq $url;
    }
    return fail(unreachable => $self->name . " does not answer: $problem", code => $was_silent ? 'timeout' : 0);
}

sub split_urls ($text) {
    return [map { s{/+\z}{}r } split /\s*,\s*/, $text];
}

1;
