package Regent::Node::Binlog::RelayFiles;

use v5.26;
use warnings;
use experimental 'signatures';

# A replica's relay log files, held open so that they stay readable after the server has purged them, and
# the search for a position of the source's binlog in them.

use List::Util 'first';
use Regent::Node::Binlog::Event qw(HEADER ROTATE FORMAT is_bookkeeping rotate_target);
use Regent::Node::Binlog::File;
use Regent::Position::File qw(file_number next_file position_text);
use Regent::Util::Error 'fail';

# How many files that the applier has finished are kept for replicas that are further behind.
use constant LOOK_BACK => 200;

# The channel's status gives: applier (its place in the relay log), executed and received (in the source's binlog).
sub new ($class, %channel) {
    my $path = sub ($name) { "$channel{directory}/$name" };
    opendir my $directory, $channel{directory} or fail(unreadable => "cannot list $channel{directory}: $!");
    my $base   = $channel{applier}{file} =~ s/\d+\z//r;
    my @names  = sort { file_number($b) <=> file_number($a) } grep { /\A\Q$base\E\d+\z/ } readdir $directory;
    my $oldest = file_number($channel{applier}{file}) - LOOK_BACK;

    # Files after a break in the numbering are left over from an earlier source.
    my $newest = $channel{applier}{file};
    $newest = next_file($newest) while -e $path->(next_file($newest));
    $newest = $names[0] if !-e $path->($newest);

    my @files;
    for my $name (grep { file_number($_) >= $oldest && file_number($_) <= file_number($newest) } @names) {
        last if @files && next_file($name) ne $files[0]->name;
        my $file = eval { Regent::Node::Binlog::File->new($path->($name)) };
        die $@ if !$file && -e $path->($name);
        unshift @files, $file // last;    # purged since the listing
    }
    fail(unreadable => "no relay log $base* in $channel{directory}") if !@files;
    return bless { %channel, files => \@files }, $class;
}

sub files ($self) { return $self->{files} }

# Where the applier stood when the files were opened.
sub applier_start ($self) {
    my $files = $self->{files};
    my $index = first { $files->[$_]->name eq $self->{applier}{file} } 0 .. $#$files;
    fail(gap => "the relay log $self->{applier}{file} is gone") if !defined $index;
    my $head = $self->_head($files->[$index]);
    return {
        index  => $index,
        offset => $self->{applier}{pos},
        log    => $self->{executed}{file} // $head->{log},
        format => $head->{format}
    };
}

# A relay file holds events of one source binlog, byte for byte, so a position is found by arithmetic from the
# file's first event. Where the replica left events out, the sum misses and that one file is read from its start.
sub locate ($self, $position) {
    my @heads = grep { ($_->{log} // '') eq $position->{file} && $self->_is_from_source($_) } $self->_named_heads;
    fail(gap => 'the relay logs do not reach back to ' . position_text($position)) if !@heads;

    my $head = first { $_->{first_pos} && $_->{first_pos} <= $position->{pos} } reverse @heads;
    return { $heads[0]->%{qw(index format)}, offset => 4, log => $heads[0]{log_before} } if !$head;

    my $offset = $head->{first_offset} + $position->{pos} - $head->{first_pos};
    $offset = $head->{first_offset} if !_is_boundary($self->{files}[$head->{index}], $offset, $position->{pos});
    return { $head->%{qw(index format log)}, offset => $offset };
}

# When the source began the binlog file from which the last transactions here came: { file, time }.
sub birth ($self) {
    my $name = ($self->{received} // {})->{file};
    for my $file (grep { defined } (reverse $self->{files}->@*)[0 .. 4]) {
        my $head = eval { $self->_head($file) } // return;
        if (!$head->{first_pos}) {
            undef $name if $head->{log};    # earlier files that name no binlog may be of the one before
            next;
        }
        $name = $head->{log} // $name;
        return if !$name || !$head->{format} || !$self->_is_from_source($head);
        return { file => $name, time => unpack 'V', $head->{format} };
    }
    return;
}

# The last file, up to the given one, that names the source's binlog.
sub naming_file ($self, $index) {
    return (first { $self->_head($self->{files}[$_])->{log} } reverse 0 .. $index) // 0;
}

sub _is_from_source ($self, $head) {
    return !$head->{format} || !$self->{source_id} || unpack('x5 V', $head->{format}) == $self->{source_id};
}

sub _is_boundary ($file, $offset, $pos) {
    my $event = $file->event_at($offset) // return $offset == $file->size;
    return 0 if !$file->is_whole($event);
    return $event->{end} - $event->{length} == $pos
        || $event->{type} == ROTATE && $offset + $event->{length} == $file->size;
}

# A file that was cut by size does not name its binlog: the name carries over from the file before, or comes
# from the replica's status. The last name must be the one that the replica reports, or all of them are suspect.
sub _named_heads ($self) {
    my @heads = map { +{ $self->_head($self->{files}[$_])->%*, index => $_ } } 0 .. $self->{files}->$#*;
    my ($log, $format) = ($self->_name_before_first_rotate(@heads));
    for my $head (@heads) {
        $head->{log_before} = $log;
        $log                = $head->{log}    //= $log;
        $format             = $head->{format} //= $format;
    }
    fail(gap => "the relay logs end in $log, but the replica reports $self->{received}{file}")
        if defined $log && $log ne $self->{received}{file};
    return @heads;
}

sub _name_before_first_rotate ($self, @heads) {
    for my $head (@heads) {
        return if $head->{log};
        return $self->{executed}{file}
            if $self->{files}[$head->{index}]->name eq $self->{applier}{file}
            && $self->{executed}{pos} >= ($head->{first_pos} // 0);
    }
    return $self->{received}{file};
}

# What precedes a file's first transaction event.
sub _head ($self, $file) {
    my $own = $file->first_event // return {};
    my ($offset, %head) = ($own->{offset} + $own->{length});
    while (my $event = $file->event_at($offset)) {
        last if $event->{length} < HEADER || !$file->is_whole($event);
        if    ($event->{type} == FORMAT) { $head{format} = $file->contents($event) }
        elsif ($event->{type} == ROTATE && $event->{server_id} != $own->{server_id}) {
            $head{log} = rotate_target($file->contents($event))->{file};
        }
        elsif (!is_bookkeeping($event->{type}) && $event->{end}) {
            @head{qw(first_offset first_pos)} = ($offset, $event->{end} - $event->{length});
            last;
        }
        $offset += $event->{length};
    }
    $file->release_window;
    return \%head;
}

1;
