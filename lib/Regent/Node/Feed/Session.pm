package Regent::Node::Feed::Session;

use v5.26;
use warnings;
use experimental 'signatures';

# The source's side of a replica's login, up to its request for events.
#
# The one-time secret is the user name. The replica's stored password is therefore never overwritten, and
# cannot be lost, whenever the manager may die.

use IO::Select;
use List::Util qw(first max);
use Regent::Position::File 'position';
use Regent::Util::Error 'fail';

use constant {
    COMPRESS             => 0x20,
    FRAME_BYTES          => 1024 * 1024,
    COM_QUERY            => 0x03,
    COM_BINLOG_DUMP      => 0x12,
    COM_BINLOG_DUMP_GTID => 0x1e,
    LONGEST_REQUEST      => 65_536,
    PATIENCE             => 2
};

# LONG_FLAG, CONNECT_WITH_DB, PROTOCOL_41, TRANSACTIONS, SECURE_CONNECTION, PLUGIN_AUTH
use constant CAPABILITIES => 0x4 | 0x8 | 0x200 | 0x2000 | 0x8000 | 0x80000;

# %source: flavor, version, server_id, uuid, gtid_mode, compresses, and the token.
sub new ($class, $socket, %source) { return bless { %source, socket => $socket, sequence => 0 }, $class }

sub sequence ($self) { return $self->{sequence} }

# Returns the position that the replica asks for.
sub negotiate ($self) {
    $self->_log_in;
    my ($command, $body) = unpack 'C a*', $self->_read;
    while ($command != COM_BINLOG_DUMP) {
        return $self->{restart_at} if $command == COM_BINLOG_DUMP_GTID && $self->{restart_at};
        $command == COM_QUERY ? $self->_answer($body) : $self->_ok;
        ($command, $body) = unpack 'C a*', $self->_read;
    }
    my ($pos, $file) = unpack 'V x6 a*', $body;
    return $self->{restart_at} // position($file, $pos) // fail(refused => 'the replica asked for no position');
}

sub _log_in ($self) {
    my $maria   = $self->{flavor} eq 'mariadb';
    my $plugin  = $maria || $self->{version} =~ /\A5\./ ? 'mysql_native_password' : 'caching_sha2_password';
    my $flags   = CAPABILITIES | ($maria ? 0 : 1) | (!$maria && $self->{compresses} ? COMPRESS : 0);
    my $version = $maria ? "5.5.5-$self->{version}" : $self->{version};
    my $salt    = join '', map { chr 33 + int rand 90 } 1 .. 20;
    $self->_write(
        pack 'C Z* V a8 x v C v v C x10 Z* Z*',
        10, $version,         1, $salt, $flags & 0xffff,
        33, 2,                $flags >> 16,
        21, substr($salt, 8), $plugin
    );

    my $login = $self->_read;
    my ($user, $proof_length) = length $login > 33 ? unpack 'x32 Z* C', $login : ('');
    if ($user ne $self->{token}) {
        $self->_error(1045, 'Access denied');
        fail(refused => 'a client without the token connected');
    }
    $self->_write("\1\3") if $plugin eq 'caching_sha2_password' && $proof_length > 1;
    $self->_ok;
    return $self->{is_framed} = $flags & COMPRESS & unpack 'V', $login;
}

# "Unknown variable" to everything else, which also makes a semi-sync replica go on without acknowledgements.
sub _answer ($self, $query) {
    return $self->_ok                                         if $query =~ /\ASET /i;
    return $self->_rows(2, ['server_id', $self->{server_id}]) if $query =~ /\ASHOW VARIABLES LIKE 'SERVER_ID'/i;
    return $self->_rows(2)                                    if $query =~ /\ASHOW VARIABLES/i;
    my %value = (
        unix_timestamp  => time,
        binlog_checksum => 'CRC32',
        binlog_gtid_pos => '',                   # anything else would overwrite what the replica has applied
        server_id       => $self->{server_id},
        server_uuid     => $self->{uuid},
        gtid_mode       => $self->{gtid_mode},
    );
    my $name = first { $query =~ /\ASELECT [\w@.]*$_/i } sort keys %value;
    return $name ? $self->_rows(1, [$value{$name} // '']) : $self->_error(1193, 'Unknown system variable');
}

sub _rows ($self, $columns, @rows) {
    my $column = pack '(C/a)6 C v V C v C x2', 'def', '', '', '', 'value', '', 12, 33, 1024, 0xfd, 0, 0;
    my $eof    = pack 'C v v', 0xfe, 0, 2;
    my @data   = map {
        join '',
            map { pack 'C/a', $_ }
            @$_
    } @rows;
    return $self->_write(chr $columns, ($column) x $columns, $eof, @data, $eof);
}

sub _ok ($self) { return $self->_write(pack 'C C C v v', 0, 0, 0, 2, 0) }
sub _error ($self, $code, $text) { return $self->_write(pack 'C v a6 a*', 0xff, $code, '#HY000', $text) }

sub _write ($self, @payloads) {
    my $packets = join '', map { pack('V', length() | ($self->{sequence}++ % 256) << 24) . $_ } @payloads;
    return $self->transmit($packets);
}

# MySQL with replica_compressed_protocol insists on the compressed protocol. Its frames may hold plain bytes.
sub transmit ($self, $packets) {
    my $frame = sub ($bytes) { pack('V', length($bytes) | ($self->{frame}++ % 256) << 24) . "\0\0\0$bytes" };
    $packets = join '', map { $frame->($_) } unpack '(a' . FRAME_BYTES . ')*', $packets if $self->{is_framed};
    print { $self->{socket} } $packets or fail(unreachable => "the replica stopped reading from the feed: $!");
    return;
}

sub _read_frame ($self) {
    my ($header, $plain_length) = unpack 'V V', $self->_read_exactly(7) . "\0";
    fail(refused => 'a client sent a malformed request') if max($header & 0xffffff, $plain_length) > LONGEST_REQUEST;
    $self->{frame} = ($header >> 24) + 1;
    my $bytes = $self->_read_exactly($header & 0xffffff);
    $bytes = _uncompress($bytes) if $plain_length;
    $self->{sequence} = 1 + unpack 'x3 C', $bytes;
    return substr $bytes, 4;
}

sub _uncompress ($bytes) {
    eval { require Compress::Zlib }
        or fail(refused => 'replica_compressed_protocol needs Compress::Zlib on this host; install the package perl');
    return Compress::Zlib::uncompress($bytes) // fail(refused => 'a client sent a malformed request');
}

sub _read ($self) {
    return $self->_read_frame if $self->{is_framed};
    my $header = unpack 'V', $self->_read_exactly(4);
    my $length = $header & 0xffffff;
    fail(refused => 'a client sent a malformed request') if !$length || $length > LONGEST_REQUEST;
    $self->{sequence} = ($header >> 24) + 1;
    return $self->_read_exactly($length);
}

sub _read_exactly ($self, $length) {
    my $bytes = '';
    while (length $bytes < $length) {
        IO::Select->new($self->{socket})->can_read(PATIENCE) or fail(timeout => 'the replica fell silent');
        sysread $self->{socket}, $bytes, $length - length $bytes, length $bytes
            or fail(unreachable => 'the replica hung up');
    }
    return $bytes;
}

1;
