package Regent::Test::Etcd;

use v5.26;
use warnings;
use experimental 'signatures';

# A real etcd cluster on loopback. With `tls`, a directory of certificates, it serves HTTPS.

use Cpanel::JSON::XS qw(decode_json encode_json);
use HTTP::Tiny;
use MIME::Base64 qw(decode_base64 encode_base64);
use Path::Tiny 'tempdir';
use Regent::Test::Util qw(end_process free_port program spawn wait_until);

use Class::Tiny qw(tls), { size => 3, directory => sub { tempdir('regent-XXXXXX') } };

sub BUILD ($self, $) {
    my @peers = map { 'http://127.0.0.1:' . free_port() } 1 .. $self->size;
    $self->{owner} = $$;
    $self->{urls}  = [map { ($self->tls ? 'https' : 'http') . '://127.0.0.1:' . free_port() } @peers];
    $self->{pids}  = [
        map {
            spawn(
                [
                    program('etcd'),
                    "--name=m$_",
                    '--data-dir=' . $self->directory . "/m$_",
                    "--listen-peer-urls=$peers[$_]",
                    "--initial-advertise-peer-urls=$peers[$_]",
                    "--listen-client-urls=$self->{urls}[$_]",
                    "--advertise-client-urls=$self->{urls}[$_]",
                    '--initial-cluster=' . join(',', map { "m$_=$peers[$_]" } 0 .. $#peers),
                    $self->tls
                    ? ('--cert-file=' . $self->tls . '/server.pem', '--key-file=' . $self->tls . '/server.key')
                    : ()
                ],
                log => $self->directory . '/log'
            )
        } 0 .. $#peers
    ];
    return wait_until 'etcd answers', sub { $self->call('kv/range', key => 'AA==')->{header} };
}

sub urls ($self) { return join ',', $self->{urls}->@* }
sub pids ($self) { return $self->{pids}->@* }

sub call ($self, $method, %body) {
    my $agent = HTTP::Tiny->new(
        no_proxy    => '127.0.0.1',
        timeout     => 5,
        verify_SSL  => 1,
        SSL_options => { $self->tls ? (SSL_ca_file => $self->tls . '/ca.pem') : () }
    );
    return decode_json(
        $agent->post("$self->{urls}[-1]/v3/$method",
            { content => encode_json(\%body), headers => { $self->{token} ? (Authorization => $self->{token}) : () } })
            ->{content}
    );
}

sub get ($self, $key) {
    return decode_base64($self->call('kv/range', key => encode_base64($key, ''))->{kvs}[0]{value} // '');
}

sub clear ($self, $prefix) {
    my %range = (key => $prefix, range_end => "$prefix\xff");
    return $self->call('kv/deleterange', map { $_ => encode_base64($range{$_}, '') } keys %range);
}

sub require_password ($self, $password) {
    $self->call('auth/user/add',   name => 'root', password => $password);
    $self->call('auth/user/grant', user => 'root', role     => 'root');
    $self->call('auth/enable');
    return $self->{token} = $self->call('auth/authenticate', name => 'root', password => $password)->{token};
}

sub DEMOLISH ($self, @) {
    local $? = $?;
    end_process($_) for $$ == $self->{owner} ? $self->pids : ();
    return;
}

1;
