package Regent::Server::PublicKey;

use v5.26;
use warnings;
use experimental 'signatures';

# Asks a MySQL server for the key with which caching_sha2_password encrypts a password when there is no TLS.
# Oracle's client library asks only if it is told to, and some releases of DBD::mysql drop that option.
# It blocks, so only a child process calls it. No password is sent.

use Exporter 'import';
use IO::Select;
use IO::Socket::IP;
use Regent::Util::Error 'fail';

our @EXPORT_OK = 'public_key_of';

use constant {
    CAPABILITIES   => 0x0200 | 0x8000 | 0x8_0000,    # protocol 4.1, its login, and plugins
    LARGEST_PACKET => 2**24,
    UTF8MB4        => 45,
    NO_PROOF       => "\0" x 32,
    OTHER_PLUGIN   => "\xfe",
    WANTS_PASSWORD => "\x01\x04",
    ASKS_FOR_KEY   => "\x02",
};

# In PEM form; nothing if the server has none to give.
sub public_key_of ($account, $seconds) {
    my $socket = IO::Socket::IP->new(PeerHost => $account->{ip}, PeerPort => $account->{port}, Timeout => $seconds)
        // fail(unreachable => "cannot ask for the server's public key: $@");
    my $dialogue = { socket => $socket, seconds => $seconds };
    my $login    = pack 'V V C x23 Z* C/a* Z*', CAPABILITIES, LARGEST_PACKET, UTF8MB4, $account->{user}, NO_PROOF,
        'caching_sha2_password';

    _receive($dialogue);
    my $answer = _ask($dialogue, $login);
    $answer = _ask($dialogue, NO_PROOF) if index($answer, OTHER_PLUGIN) == 0;
    return if $answer ne WANTS_PASSWORD;
    return _ask($dialogue, ASKS_FOR_KEY) =~ /\A\x01(-----BEGIN .*)/s ? $1 : ();
}

sub _ask ($dialogue, $payload) {
    syswrite $dialogue->{socket}, pack('V', length($payload) | ($dialogue->{number} + 1) << 24) . $payload;
    return _receive($dialogue);
}

sub _receive ($dialogue) {
    my $header = unpack 'V', _read($dialogue, 4);
    $dialogue->{number} = $header >> 24;
    return _read($dialogue, $header % LARGEST_PACKET);
}

sub _read ($dialogue, $length) {
    my ($socket, $bytes) = ($dialogue->{socket}, '');
    while (length $bytes < $length) {
        my $is_ready = IO::Select->new($socket)->can_read($dialogue->{seconds});
        next if $is_ready && sysread $socket, $bytes, $length - length $bytes, length $bytes;
        fail(unreachable => 'the server did not send its public key');
    }
    return $bytes;
}

1;
