package Regent::Test::ProxySQL::Packet;

use v5.26;
use warnings;
use experimental qw(signatures bitwise);

# What is inside the packets.

use Digest::SHA qw(sha1 sha256);
use Exporter 'import';

use constant {
    COM_QUIT             => "\x01",
    COM_INIT_DB          => "\x02",
    COM_QUERY            => "\x03",
    COM_PING             => "\x0e",
    IN_TRANSACTION       => 0x1,
    AUTOCOMMIT           => 0x2,
    NO_BACKSLASH_ESCAPES => 0x200,
    WITH_SCHEMA          => 0x8,
    NATIVE_PASSWORD      => 'mysql_native_password',
    UTF8                 => 33,

    # Long passwords and flags, found rows, protocol 4.1, transactions, secure connection, authentication plugins.
    CAPABILITIES => 0x8_a207,
};

our @EXPORT_OK = qw(COM_QUIT COM_INIT_DB COM_QUERY COM_PING IN_TRANSACTION AUTOCOMMIT NO_BACKSLASH_ESCAPES WITH_SCHEMA
    NATIVE_PASSWORD UTF8 CAPABILITIES ok_packet error_packet result_packets error_code is_ok is_eof status_of scramble);

my %WIDTH = (0xfc => 2, 0xfd => 3, 0xfe => 8);

sub ok_packet ($status, $rows = 0) { return "\0" . _number($rows) . pack 'xvv', $status, 0 }

sub error_packet ($code, $state, $text) { return pack('Cv', 0xff, $code) . "#$state$text" }

sub result_packets ($status, $names, $rows) {
    my $eof = pack 'Cvv', 0xfe, 0, $status;
    return (_number(scalar @$names), map({ _text_column($_) } @$names), $eof, map({ _texts(@$_) } @$rows), $eof);
}

sub error_code ($packet) { return ord($packet) == 0xff ? unpack 'xv', $packet : 0 }
sub is_ok      ($packet) { return ord($packet) == 0 }
sub is_eof     ($packet) { return ord($packet) == 0xfe && length($packet) < 9 }

# Of an OK or an EOF.
sub status_of ($packet) {
    return unpack 'x3v', $packet if is_eof($packet);
    my $offset = 1;
    $offset += 1 + ($WIDTH{ ord substr $packet, $offset } // 0) for qw(rows insert_id);
    return unpack "x$offset v", $packet;
}

sub scramble ($plugin, $password, $salt) {
    return sha1($password) ^. sha1($salt . sha1(sha1($password))) if $plugin eq NATIVE_PASSWORD;
    return sha256($password) ^. sha256(sha256(sha256($password)) . $salt);
}

sub _number ($number) { return $number < 0xfb ? chr $number : pack 'CQ<', 0xfe, $number }

sub _texts (@values) {
    return join '', map { defined ? _number(length) . $_ : "\xfb" } @values;
}

sub _text_column ($name) { return _texts('def', '', '', '', $name, '') . pack 'CvVCvCxx', 12, UTF8, 15, 0xfd, 1, 0x1f }

1;
