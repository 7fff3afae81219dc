package Regent::Node::Login;

use v5.26;
use warnings;
use experimental 'signatures';

# Logs in to another server from this host, as the replica here would. Accounts, firewalls and certificates all
# depend on where a login comes from.

use Regent::Node::Client;

use constant SECONDS => 1.5;

# A channel's options, and the client's names for them.
my %CLIENT_OPTION = (
    SSL_CA      => 'ssl-ca',
    SSL_CAPATH  => 'ssl-capath',
    SSL_CERT    => 'ssl-cert',
    SSL_KEY     => 'ssl-key',
    SSL_CIPHER  => 'ssl-cipher',
    TLS_VERSION => 'tls-version',
);

# %args: directories (of the client), flavor, host, port, user, password, options (the channel's).
# Gives the account's `grants`, or the `code` and `text` of what went wrong.
sub rehearse (%args) {
    my $program = Regent::Node::Client::find_program($args{directories}->@*);
    my %options = (%args{qw(host port user password)}, protocol => 'TCP', 'connect-timeout' => 1, _security(%args));
    my $client  = Regent::Node::Client->new($program, \%options, 'SHOW GRANTS');
    my $rows    = eval { $client->rows(SECONDS) };
    return { grants => [map { values %$_ } @$rows] } if $rows;
    my ($code, $text) = $client->problem =~ /^ERROR (\d+)[^:]*: (.*)/m;
    return { code => $code // 0, text => $text // $client->problem };
}

# A client ignores a loose option that it does not know.
sub _security (%args) {
    my $channel = $args{options};
    my %options = map { $channel->{$_} ? ("loose-$CLIENT_OPTION{$_}" => $channel->{$_}) : () } keys %CLIENT_OPTION;
    %options = () if !$channel->{SSL};
    $options{'loose-bind-address'} = $channel->{BIND};

    my $verifies = $channel->{SSL} && $channel->{SSL_VERIFY_SERVER_CERT} ? 1 : 0;
    return (%options, 'loose-ssl' => $channel->{SSL}, 'loose-ssl-verify-server-cert' => $verifies)
        if $args{flavor} eq 'mariadb';
    my $mode = $verifies ? 'VERIFY_IDENTITY' : $channel->{SSL} ? 'REQUIRED' : 'DISABLED';
    return (%options, 'loose-ssl-mode' => $mode, 'loose-get-server-public-key' => 1);
}

1;
